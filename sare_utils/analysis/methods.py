"""Every score for wrong answers or wrong steps: its name and its colour, in one table."""

from enum import Enum, StrEnum


class Family(Enum):
    """What a score looks at. Each family keeps one colour in every figure."""

    CONTROL = "#949494"
    RIVAL = "#333333"
    ENERGY = "#029e73"
    OURS = "#cc78bc"
    EARLIER = "#ca9161"


class Method(StrEnum):
    """A score. Code names a member; a member's value is its key in a `Ranking` and in stored files.

    A value never changes. `label` is what a reader sees, and `colour` is the family's.
    """

    label: str
    colour: str

    def __new__(cls, key: str, family: Family, label: str = "") -> Method:
        method = str.__new__(cls, key)
        method._value_ = key
        method.label, method.colour = label or key, family.value
        return method

    # The paper's detectors and baselines, and our controls for them.
    SARE_AND_COUNT = "SARE + count", Family.ENERGY
    SARE = "SARE", Family.ENERGY
    TOKEN_COUNT = "Token count", Family.RIVAL
    LOG_PROBABILITY = "Log-probability", Family.RIVAL
    ENTROPY = "Entropy", Family.RIVAL
    PERPLEXITY = "Perplexity", Family.RIVAL
    SELF_CERTAINTY = "Self-certainty", Family.RIVAL
    BASELINES = "All baselines", Family.RIVAL
    BASELINES_AND_SARE = "All baselines + SARE", Family.ENERGY
    SHUFFLED = "SARE, shuffled traces", Family.CONTROL
    FLAG_EVERYTHING = "Flag everything", Family.CONTROL

    # Rivals from other papers, and our detector.
    QUESTION_LENGTH = "Question length", Family.CONTROL
    LEAST_LOG_PROBABILITY = "Least log-probability", Family.RIVAL
    DEEPCONF = "DeepConf", Family.RIVAL
    COE_R = "CoE-R", Family.RIVAL
    COE_C = "CoE-C", Family.RIVAL
    DEEP_THINKING = "Deep-Thinking Ratio", Family.RIVAL
    PROBE = "Linear probe", Family.RIVAL
    # Version 0.3's design keeps the key that its recorded scores have.
    FIRST_DESIGN = "Ours", Family.EARLIER, "Our earlier detector"
    OURS = "Our detector", Family.OURS

    # Controls that need no model.
    QUESTION_WORDS = "TF-IDF, question", Family.CONTROL
    ALL_WORDS = "TF-IDF, question + response", Family.CONTROL
    NUMBER_CHECKS = "Number checks", Family.CONTROL

    # Stacks that show what geometry adds.
    PLAIN = "length and confidence", Family.RIVAL, "Length and confidence"
    PLAIN_AND_GEOMETRY = "with geometry", Family.ENERGY, "Length, confidence, geometry"
    OURS_AND_GEOMETRY = "Our detector + geometry", Family.ENERGY

    # Scores of single steps.
    LOW_ENERGY = "Low energy", Family.ENERGY
    LOW_ENERGY_FOR_LENGTH = "Low energy for its length", Family.ENERGY
    STEP_LENGTH = "Step length", Family.RIVAL
    POSITION = "Position", Family.RIVAL
    PLACE = "Length and position", Family.RIVAL
    STEP_GEOMETRY = "Geometry", Family.ENERGY
    HIDDEN_STATES = "Hidden states", Family.RIVAL


CONFIDENCES = [Method.LOG_PROBABILITY, Method.ENTROPY, Method.PERPLEXITY, Method.SELF_CERTAINTY]
_BY_KEY: dict[object, Method] = {method.value: method for method in Method}


def label_of(key: object) -> str:
    """What to show for a `key`, which may be a method's."""
    return _BY_KEY[key].label if key in _BY_KEY else str(key)


def colour_of(key: object) -> str:
    """A method's colour, or the rivals' for any other `key`."""
    return _BY_KEY[key].colour if key in _BY_KEY else Family.RIVAL.value
