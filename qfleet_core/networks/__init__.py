"""The neural networks of the built-in algorithms, and their building blocks."""
