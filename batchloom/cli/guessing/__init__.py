"""Which arrays of a file are its samples: by the file's format if that is known, else by names and lengths."""
