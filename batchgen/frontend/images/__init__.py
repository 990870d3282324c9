"""From the images of a request to what a model sees of them."""
