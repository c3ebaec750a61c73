"""Speeds up Triton's interpreter, for the tests alone."""

import importlib.util


def speed_up_interpreter():
    """It patches the language again at every call of a helper. Once a launch is enough."""
    if importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_lang(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def call(self, *args, **kwargs):
        scopes.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_lang, call
