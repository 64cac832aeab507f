"""The HTTP server behind `mdha serve`. docs/serving.md describes its routes and limits."""
