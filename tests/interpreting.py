"""Spares Triton's interpreter two kinds of work that change no result."""

from dataclasses import replace


def speed_up():
    """Imports Triton, so TRITON_INTERPRET must be set by now."""
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction, interpreter_builder

    # It repeats integer arithmetic in 64 bits, for an assertion that it makes only when debugging.
    options = interpreter_builder.options
    interpreter_builder.options = replace(options, sanitize_overflow=options.debug)

    # It patches the language anew for every call of a device function. Once for each module in a launch is enough.
    launch, patch_and_call, patched = GridExecutor.__call__, InterpretedFunction.__call__, set()

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return patch_and_call(self, *args, **kwargs)

    GridExecutor.__call__, InterpretedFunction.__call__ = launch_afresh, call
