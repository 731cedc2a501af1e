"""The error that says why a model cannot be exported."""


class ExportError(ValueError):
    pass
