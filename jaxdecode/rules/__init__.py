"""Ready-made rules. Each overrides one method of `Rule`, as a user's would."""

from jaxdecode.rules.epsilon import Epsilon
from jaxdecode.rules.eta import Eta
from jaxdecode.rules.sequence_bias import SequenceBias
from jaxdecode.rules.stop_loops import StopLoops
from jaxdecode.rules.top_n_sigma import TopNSigma
from jaxdecode.rules.typical_p import TypicalP
from jaxdecode.rules.xtc import Xtc

__all__ = ["Epsilon", "Eta", "SequenceBias", "StopLoops", "TopNSigma", "TypicalP", "Xtc"]
