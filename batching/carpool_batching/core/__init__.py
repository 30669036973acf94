"""What every layer shares: sessions, specs, tensors, tasks, results and errors."""
