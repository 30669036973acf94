from support.scripted import scripted  # noqa: F401
