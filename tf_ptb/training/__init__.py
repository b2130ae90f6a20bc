"""Training. trainer.py has the outer loop, and loop.py the compiled steps."""
