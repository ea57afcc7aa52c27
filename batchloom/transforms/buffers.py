from batchloom.buffers import Buffers as Buffers
