"""What a sample is. Datasets read rows by number and know nothing of order, ranks or threads."""
