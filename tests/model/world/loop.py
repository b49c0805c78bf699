"""The event loop of one process. It puts its callbacks among the clock's steps."""

import asyncio
import contextvars

from world.clock import Step

_ROUNDS_OF_CANCELLING = 30


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, process, clock, shortest_pause):
        self._process, self._clock, self._shortest_pause = process, clock, shortest_pause
        self._tasks = {}

    def time(self):
        return self._clock.now

    def call_soon(self, callback, *args, context=None):
        context = contextvars.copy_context() if context is None else context
        return self._clock.soon(Step(callback, args, self._process, context))

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._clock.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        step = Step(callback, args, self._process, contextvars.copy_context() if context is None else context)
        if when > self._clock.now:
            when = max(when, self._clock.now + self._shortest_pause) + 1e-6  # No real timer is exactly on time.
        return self._clock.at(when, step) if self._process.is_alive else step

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **keywords):
        if not self._process.is_alive:
            coro.close()
            return self.create_future()
        task = asyncio.Task(coro, loop=self, **keywords)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def run_in_executor(self, executor, func, *args):
        future = self.create_future()

        def work():
            try:
                result = func(*args)
            except Exception as error:
                return future.done() or future.set_exception(error)
            return future.done() or future.set_result(result)

        self._process.start(work)
        return future

    def run_step(self, step):
        asyncio._set_running_loop(self)
        try:
            step.context.run(step.function, *step.arguments)
        except Exception as error:
            self._process.note_accident(error)
        finally:
            asyncio._set_running_loop(None)

    def call_exception_handler(self, context):
        self._process.note_accident(context.get("exception") or RuntimeError(context["message"]))

    def unwind(self, rounds=_ROUNDS_OF_CANCELLING):
        """The process has ended, and its tasks can do nothing more. Left alone, they would unwind in a later test."""
        for task in list(self._tasks):
            task.cancel()
        if self._tasks and rounds:
            self._clock.soon(Step(self.unwind, (rounds - 1,)))

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False
