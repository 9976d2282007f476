"""Small helpers that every layer uses: argument checks, path types and the wording of errors."""
