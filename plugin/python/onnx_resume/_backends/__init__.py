"""The array libraries that execute a run's update. Keras runs on any of them."""
