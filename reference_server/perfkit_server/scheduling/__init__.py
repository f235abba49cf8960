"""What happens between a checked request and a backend: batching, sequences, ensembles."""
