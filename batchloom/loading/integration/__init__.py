"""What a Loader must know of Lightning's Trainer and Fabric to run under them."""
