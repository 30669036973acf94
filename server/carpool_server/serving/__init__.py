"""What is served now, and the way to it. It reads no model files and knows no protocol."""
