"""The conformance tests that every model must pass, including checks for label leakage.

To run them on your own model with pytest:

    from bench.testing import ModelSuite
    from my_model import MyModel

    class TestMyModel(ModelSuite):
        model = MyModel
"""

from bench.testing.fixtures import ModelFixture
from bench.testing.reply_checks import ReplyChecks
from bench.testing.topic_checks import TopicChecks

__all__ = ["ModelFixture", "ModelSuite"]


class ModelSuite(TopicChecks, ReplyChecks):
    """The base class for a model's pytest suite. Subclass it and set `model`. Tests that do not apply are skipped.

    Attributes:
        model: The `bench.Model` subclass to test.
        device: The device to train and predict on. The default is "cpu".
    """
