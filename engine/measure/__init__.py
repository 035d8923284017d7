"""Speed and quality, counted as llama.cpp's tools count them."""
