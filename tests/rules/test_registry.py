"""What a type checker is told agrees with what the constraints declare."""

from absl.testing import absltest

from jaxdecode.rules.keywords import registry


class RegistryTest(absltest.TestCase):
    def test_the_typed_dicts_name_every_keyword(self):
        self.assertCountEqual(registry.LoopKeywords.__annotations__, registry.KEYWORDS)
        self.assertCountEqual(registry.BatcherKeywords.__annotations__, registry.SIZES)
        self.assertCountEqual(
            [*registry.RequestKeywords.__annotations__, "bias"], registry.REQUEST_DEFAULTS
        )
