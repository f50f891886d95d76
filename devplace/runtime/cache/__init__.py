"""What is kept of a prepared model between uses: in memory, on disk, and the keys of both."""
