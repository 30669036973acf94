"""Coverage-guided fuzzing of the decoders that this project wrote: `make fuzz`."""
