"""Put a file to train on in the working folder."""

import shutil

from batchloom.demos import digits

if __name__ == "__main__":
    shutil.copyfile(digits.path(), "digits.h5")
