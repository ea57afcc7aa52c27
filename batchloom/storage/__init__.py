"""From bytes to arrays: file formats, and the cache of decoded blocks. No torch."""
