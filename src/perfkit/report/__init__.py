"""Shows a run: in the terminal, and as HTML, Markdown, JUnit and CSV. It computes no statistics."""
