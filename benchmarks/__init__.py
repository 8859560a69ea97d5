"""Speed and correctness, side by side with hand-written loops and with other libraries."""
