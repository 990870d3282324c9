"""Spare Triton's interpreter two chores that change no result, and take most of its time."""

import dataclasses

from triton.runtime import interpreter


def install():
    # Each sum of 32-bit integers is checked for overflow, by an assertion that is then dropped.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # Each call of a device function patches all of triton.language again. Once a launch is enough.
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_once
