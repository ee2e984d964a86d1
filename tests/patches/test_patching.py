from fairseq.data import data_utils

from fairseq_ext import plugin
from fairseq_ext.patches.patching import unpatched, wrap


def test_patch_applies_once_and_can_be_disabled():
    class Owner:
        def value(self):
            return 3

    def double(original, self):
        return 2 * original(self)

    def increment(original, self):
        return original(self) + 1

    for patch in double, increment, double:
        wrap(Owner, "value", patch)
    with unpatched(double):
        assert Owner().value() == 4
    with unpatched():
        assert Owner().value() == 3
    assert Owner().value() == 7


def test_install_is_idempotent():
    before = data_utils.batch_by_size
    plugin.install_hooks()
    assert data_utils.batch_by_size is before
