"""The network classes by the name that weights files store, and the forms that `train` offers."""

from dataclasses import replace
from typing import Any

from unjello.core.errors import UnjelloError
from unjello.model.jamnet.network import Jamnet, JamnetConfig
from unjello.model.jamnet.paper import PaperJamnet, PaperJamnetConfig
from unjello.model.live.network import LiveConfig, LiveNet
from unjello.model.network import Network
from unjello.model.tma.network import TmaConfig, TmaNet
from unjello.model.tma.paper import PaperTmaNet
from unjello.model.tma.transformer import TransformerConfig

_VARIANTS: dict[str, tuple[type[Network], type]] = {
    "live": (LiveNet, LiveConfig),
    "tma": (TmaNet, TmaConfig),
    "tma-paper": (PaperTmaNet, TransformerConfig),
    "jamnet": (Jamnet, JamnetConfig),
    "jamnet-paper": (PaperJamnet, PaperJamnetConfig),
}

_PLAIN = TransformerConfig()
ABLATIONS = {  # the rows of the time-aware paper's Table 1
    "plain": _PLAIN,
    "no-tma": replace(_PLAIN, is_time_aware=False),
    "no-dca": replace(_PLAIN, is_deformable=False),
    "one-stream": replace(_PLAIN, has_two_streams=False),
}
FORMS: dict[str, dict[str, Any]] = {  # configurations by architecture; the first is the default
    "live": {"standard": LiveConfig()},
    "tma": {"guided": TmaConfig(), **ABLATIONS},
    "jamnet": {"narrow": JamnetConfig(), "published": PaperJamnetConfig()},
}


def get_form(architecture: str, form: str | None = None) -> Any:
    """Return the form's configuration."""
    if architecture not in FORMS:
        raise UnjelloError(f"`network` must be one of {', '.join(FORMS)}; got {architecture!r}.")
    forms = FORMS[architecture]
    if form is not None and form not in forms:
        raise UnjelloError(f"`form` must be one of {', '.join(forms)} for {architecture}; got {form!r}.")
    return forms[form or next(iter(forms))]


def get_variant(config: Any) -> str:
    return next(name for name, (_, config_class) in _VARIANTS.items() if type(config) is config_class)


def create_network(config: Any) -> Network:
    """Return the network that `config` describes, with random weights."""
    return _VARIANTS[get_variant(config)][0](config)


def parse_config(variant: str, values: dict[str, Any]) -> Any:
    """Invert `dataclasses.asdict` and a JSON round trip."""
    return _VARIANTS[variant][1](**{key: _convert_lists(value) for key, value in values.items()})


def _convert_lists(value: Any) -> Any:
    return tuple(map(_convert_lists, value)) if isinstance(value, list) else value
