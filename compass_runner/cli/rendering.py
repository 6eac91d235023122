"""The former path and names of `views.transcript`."""

from .views.transcript import TranscriptFormatter


class Story(TranscriptFormatter):
    tell = TranscriptFormatter.format
