"""A dense model, a mixture and a hybrid, each with servers that start on first use."""

from functools import cached_property

import pytest
from checkpoints import save_changed, train
from tiny_models import HYBRID, MIXTURE

RECORD = "--enable-return-routed-experts"
ROUTED = {"mixture": MIXTURE, "hybrid": HYBRID}

every_kind = pytest.mark.parametrize("kind", ["dense", *ROUTED], indirect=True)
routed_kinds = pytest.mark.parametrize("kind", ROUTED, indirect=True)


class Kind:
    """Servers record routed experts if there are any, so equal choices have equal experts too."""

    def __init__(self, folder, flags, start, start_kv, stack):
        self.folder, self.flags = folder, flags
        self._start, self._start_kv, self._keep = start, start_kv, stack.enter_context

    def start(self, *flags, model=None):
        return self._start(*self.flags, *flags, model=model or self.folder)

    def start_kv(self, *flags):
        return self._start_kv(*self.flags, *flags, model=self.folder)

    @cached_property
    def trained(self):
        return save_changed(self.folder, self.folder.with_suffix(".trained"), train)

    @cached_property
    def server(self):
        return self._keep(self.start())

    @cached_property
    def trained_server(self):
        return self._keep(self.start("--weight-version", "new", model=self.trained))

    @cached_property
    def prefiller(self):
        return self._keep(self.start_kv("--host", "127.0.0.2"))

    @cached_property
    def decoder(self):
        return self._keep(self.start_kv("--host", "127.0.0.3"))
