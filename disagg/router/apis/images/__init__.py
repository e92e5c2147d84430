"""Images in requests: reading their files, fetching their URLs, and resizing them for the model."""
