"""The array libraries that execute a run's nodes. Keras runs on any of them."""
