"""The parameters that a run of a text model takes."""

RAW = "raw"
"""Leave out the closing activation or normalisation."""
CUT_LEFT = "cut_left"
"""Whether a text that is too long loses its start, or else its end."""
