"""Spare Triton's interpreter chores that change no result, and take most of its time."""

import dataclasses

from triton.runtime import interpreter


def install():
    # Each sum of 32-bit integers is checked for overflow, by an assertion that is then dropped.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # Each operation builds a table of all types to look one up. A block's type is its elements'.
    look_up, types = interpreter._get_np_dtype, {}

    def numpy_type(kind):
        name = "pointer" if kind.scalar.is_ptr() else kind.scalar.name
        if name not in types:
            types[name] = look_up(kind)
        return types[name]

    interpreter._get_np_dtype = numpy_type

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
