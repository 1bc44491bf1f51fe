"""Network, prior and likelihood: the only place that states the classification model."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.infer import init_to_median, init_to_value

from bnnrg.classifier.augmentation import rotate_randomly
from bnnrg.classifier.flax_network import FlaxNetwork, PreparedImages, is_network
from bnnrg.classifier.likelihood import observe_labels
from bnnrg.classifier.priors import Prior, assign_priors, build_prior, describe_prior, sample_from_priors
from bnnrg.datasets.dataset import IMAGES_KEY, Dataset, check_label_range
from bnnrg.errors import InputError, get_option
from bnnrg.images.preprocessing import MAX_STAMP_SIZE, STAMP_SIZE
from bnnrg.networks import DEFAULT_NETWORK, NETWORKS, PreparingNetwork, ViewNetwork
from bnnrg.posterior.latents import Sites, Values
from bnnrg.settings import check_count, convert_to_scalar


@dataclasses.dataclass(frozen=True)
class ModelDescription:
    """A classifier with a built-in network and priors, in types that JSON can encode."""

    network: str
    options: dict[str, Any]
    priors: dict[str, Any]
    preprocessing: dict[str, Any]


class Classifier:
    """A NumPyro model, ``model(images, labels=None)``, around a Flax network.

    Each weight array is a latent site with a dotted name, such as ``conv1.kernel``. The observed
    site is ``labels``, and ``logits`` is a deterministic site. Any further head of the network has the
    sites ``labels.<head>`` and ``logits.<head>``.

    Parameters
    ----------
    network
        Maps standardised images (image, y, x, channel) to logits (image, class), or to a dictionary of
        logits by head. It is a Linen module, or an NNX module or its class. By default :class:`PolarNet`.
    prior
        One distribution for every weight, or a mapping to distributions from a site's name, a
        layer's name, or a pattern such as ``"*.kernel"``. A function ``prior(name, shape)``, which may
        sample hyperpriors, can stand for any distribution. By default a kernel's prior is Gaussian with
        variance ``2 / fan in``, and that of a bias has standard deviation 0.1.
    image_size
        The side of the images, in pixels.
    pixel_mean, pixel_std
        The network sees ``(pixels / 255 - pixel_mean) / pixel_std``. The defaults are MiraBest's.
        A network with its own view does not use them.
    channel_count
        The number of channels of the images.
    input_shapes
        The network's other inputs, which it takes as keywords, and the shape of each for one source.
    """

    def __init__(
        self,
        network: Any = None,
        prior: Prior | Mapping[str, Prior] | None = None,
        *,
        image_size: int = STAMP_SIZE,
        pixel_mean: float = 0.0031,
        pixel_std: float = 0.035,
        channel_count: int = 1,
        input_shapes: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        network = NETWORKS[DEFAULT_NETWORK]() if network is None else network
        if not is_network(network):
            raise InputError(f"network must be a Flax module, such as PolarNet(), not {network!r}")
        if not isinstance(network, nn.Module):
            from bnnrg.classifier.nnx_adapter import NNXAdapter

            network = NNXAdapter.from_network(network)
        self.network: nn.Module = network
        check_count("image_size", image_size, maximum=MAX_STAMP_SIZE)
        self.image_size, self.pixel_mean, self.pixel_std = (
            int(image_size),
            float(pixel_mean),
            float(pixel_std),
        )
        check_count("channel_count", channel_count)
        if channel_count > 1 and (
            isinstance(self.network, ViewNetwork) or type(self.network) in NETWORKS.values()
        ):
            raise InputError(f"{type(self.network).__name__} takes one channel, not {channel_count}")
        self.channel_count = int(channel_count)
        self.input_shapes = {name: tuple(map(int, shape)) for name, shape in (input_shapes or {}).items()}
        self.flax_network = FlaxNetwork(self.network, self._build_blank_inputs)
        self.shapes, self.has_dropout = self.flax_network.weight_shapes, self.flax_network.is_stochastic
        self.heads = list(self.flax_network.class_counts)
        self.num_classes = self.flax_network.class_counts[self.heads[0]]
        self.priors = assign_priors({} if prior is None else prior, self.shapes)
        # Compiled once, so that the many traces that NumPyro makes of a model are cheap.
        self._apply = jax.jit(self._apply_network, static_argnames="shared_dropout")

    def __call__(self, images: Any, labels: Any = None) -> None:
        """``images`` is (source, y, x) in 0-255, or what :meth:`prepare` made of them."""
        self._observe_heads(self._sample_weights() | self._sample_statistics(), images, labels)

    def run_training_model(self, images: Any, labels: Any = None) -> None:
        """The model in which batch normalisation uses the statistics of ``images``, and has no sites."""
        self._observe_heads(self._sample_weights(), images, labels)

    def compute_logits(
        self,
        weights: Mapping[str, Array],
        images: Any,
        key: Array | None = None,
        shared_dropout: bool = False,
        head: str | None = None,
    ) -> Array:
        """Return the logits of ``head``, by default the first.

        With ``shared_dropout``, ``key`` drops the same units for every image.
        """
        logits = self._apply(self.select_variables(weights), images, key, shared_dropout=shared_dropout)
        return get_option("head", head or self.heads[0], logits)

    def select_variables(self, values: Mapping[str, Array]) -> Values:
        """Return the weights and batch statistics among ``values``, without any hyperparameters."""
        names = self.shapes | self.flax_network.statistic_shapes
        return {name: value for name, value in values.items() if name in names}

    def prepare(self, images: Any, key: Array | None = None, phase: Array | int = 0) -> PreparedImages:
        """Do all the work that needs no weights, once, for images that will be used many times.

        Parameters
        ----------
        images
            (source, y, x) in 0-255, with a last axis if there are several channels. If the network has
            other inputs, a dictionary of those and of ``"images"``.
        key
            If given, the images are also augmented at random, for one update of training.
        phase
            The phase of a :class:`ViewNetwork`'s view.

        Returns
        -------
        PreparedImages
            What the model accepts in place of ``images``.
        """
        self.check_inputs(images)
        others = dict(images) if isinstance(images, Mapping) else {IMAGES_KEY: images}
        images = others.pop(IMAGES_KEY)
        if isinstance(self.network, ViewNetwork):
            stamps = images if images.dtype == jnp.uint8 else jnp.rint(images).clip(0, 255).astype(jnp.uint8)
            return PreparedImages(self.network.build_view(stamps, key, phase), others)
        if key is not None:
            images = rotate_randomly(key, images)
        scale, offset = 1 / (255 * self.pixel_std), self.pixel_mean / self.pixel_std
        inputs = (jnp.asarray(images, float) * scale - offset).reshape(*images.shape[:3], self.channel_count)
        return PreparedImages(
            self.network.prepare_input(inputs) if isinstance(self.network, PreparingNetwork) else inputs,
            others,
        )

    def orient_images(self, prepared: PreparedImages, index: Array) -> PreparedImages:
        """Return the images in the orientation of the pair of draws ``index`` of a prediction."""
        if isinstance(self.network, ViewNetwork):
            return dataclasses.replace(prepared, inputs=self.network.orient_view(prepared.inputs, index))
        return prepared

    @property
    def has_orientations(self) -> bool:
        return isinstance(self.network, ViewNetwork)

    def sample_initial_weights(self, key: Array) -> Values:
        """Return a value for each site: the network's own, or a prior draw where its support excludes that.

        A hyperparameter gets the median of its prior.
        """
        variables = self.flax_network.init_variables(key)

        def select_value(site: dict[str, Any]) -> Any:
            if site["type"] != "sample" or site["name"] not in variables:
                return init_to_median(site, num_samples=101)
            value, prior = variables[site["name"]].astype(float), site["fn"]
            if getattr(prior.support, "base_constraint", prior.support) is dist.constraints.real:
                return value
            is_supported = jnp.isfinite(dist.biject_to(prior.support).inv(value)).all()
            return jnp.where(is_supported, value, prior.sample(site["kwargs"]["rng_key"]))

        with handlers.block(), handlers.trace() as trace, handlers.substitute(substitute_fn=select_value):
            handlers.seed(self._sample_weights, key)()
        values = {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}
        return variables | values

    def init_strategy(self, key: Array) -> Callable:
        """Initialise NumPyro's samplers and autoguides, whose default is far too wide for a network.

        Parameters
        ----------
        key
            Seeds the network's own initialisation.

        Returns
        -------
        Callable
            The ``init_strategy`` or ``init_loc_fn`` to give to NumPyro.
        """
        return init_to_value(values=jax.jit(self.sample_initial_weights)(key))

    def check_dataset(self, data: Dataset) -> None:
        """Raise ``InputError`` unless the images and labels of ``data`` suit the network."""
        self.check_inputs(data.get_inputs())
        check_label_range(data.labels, self.num_classes)
        targets = data.targets if isinstance(data.targets, dict) else {self.heads[0]: data.targets}
        if next(iter(targets)) != self.heads[0]:
            raise InputError(f"labels must start with the network's first head, {self.heads[0]!r}")
        for head, labels in targets.items():
            class_count = get_option("head", head, self.flax_network.class_counts)
            if labels is not None and labels.ndim == 1:
                check_label_range(labels, class_count)
            elif labels is not None and labels.shape[1] != class_count:
                raise InputError(
                    f"labels have {labels.shape[1]} columns, but {head!r} has {class_count} classes"
                )

    def complete_inputs(self, images: Any) -> Any:
        """Return inputs that have ``images`` (source, y, x) in every channel, and ones for any others."""
        if self.channel_count > 1:
            images = np.repeat(images[..., None], self.channel_count, -1)
        others = {
            name: np.ones((len(images), *shape), np.float32) for name, shape in self.input_shapes.items()
        }
        return {IMAGES_KEY: images, **others} if others else images

    @cached_property
    def sites(self) -> Sites:
        images = np.zeros((1, self.image_size, self.image_size), np.uint8)
        return Sites.from_model(
            self, self.complete_inputs(images), dict.fromkeys(self.heads, np.zeros(1, int))
        )

    @property
    def num_weights(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def last_layer(self) -> list[str]:
        """The sites of the layer that the network builds last."""
        layer = list(self.shapes)[-1].rpartition(".")[0]
        return [name for name in self.shapes if name.rpartition(".")[0] == layer]

    def build_description(self) -> ModelDescription | None:
        """Return what :meth:`from_description` needs; None if the network or a prior is the user's own."""
        names = {network: name for name, network in NETWORKS.items()}
        priors = {name: describe_prior(prior) for name, prior in self.priors.items()}
        if type(self.network) not in names or None in priors.values():
            return None
        values = {
            field: convert_to_scalar(getattr(self.network, field.name))
            for field in dataclasses.fields(self.network)
            if field.name not in ("parent", "name")
        }
        options = {field.name: value for field, value in values.items() if value != field.default}
        return ModelDescription(names[type(self.network)], options, priors, self.preprocessing)

    @property
    def preprocessing(self) -> dict[str, Any]:
        options: dict[str, Any] = {
            name: getattr(self, name) for name in ("image_size", "pixel_mean", "pixel_std")
        }
        if self.channel_count > 1:
            options["channel_count"] = self.channel_count
        if self.input_shapes:
            options["input_shapes"] = {name: list(shape) for name, shape in self.input_shapes.items()}
        return options

    @classmethod
    def from_description(cls, description: ModelDescription) -> Classifier:
        """Return the model that :meth:`build_description` described."""
        network = get_option("network", description.network, NETWORKS)(**description.options)
        priors = {name: build_prior(prior) for name, prior in description.priors.items()}
        return cls(network, priors, **description.preprocessing)

    def __repr__(self) -> str:
        return f"<Classifier: {type(self.network).__name__} with {self.num_weights:,} weights>"

    def check_inputs(self, inputs: Any) -> None:
        """Raise ``InputError`` unless ``inputs`` are a stack of this model's images, and its other inputs."""
        others = dict(inputs) if isinstance(inputs, Mapping) else {IMAGES_KEY: inputs}
        self.check_image_shape(np.shape(others.pop(IMAGES_KEY, ())))
        if (shapes := {name: array.shape[1:] for name, array in others.items()}) != self.input_shapes:
            raise InputError(
                f"the classifier has input_shapes={self.input_shapes}, but the data have {shapes}"
            )

    def check_image_shape(self, shape: tuple[int, ...]) -> None:
        """Raise ``InputError`` unless ``shape`` is that of a stack of this model's images."""
        expected = (self.image_size, self.image_size, self.channel_count)[: 2 + (self.channel_count > 1)]
        if shape[1:] != expected:
            hint = (
                "; set the classifier's channel_count"
                if len(shape) == 4 and shape[1:3] == expected[:2]
                else ""
            )
            raise InputError(
                f"images must have shape (source, {', '.join(map(str, expected))}), not {shape}{hint}"
            )

    def _build_blank_inputs(self, count: int) -> PreparedImages:
        others = {name: jnp.zeros((count, *shape)) for name, shape in self.input_shapes.items()}
        if isinstance(self.network, ViewNetwork):
            stamps = jax.ShapeDtypeStruct((count, self.image_size, self.image_size), jnp.uint8)
            view = jax.tree.map(jnp.zeros_like, jax.eval_shape(self.network.build_view, stamps))
            return PreparedImages(view, others)
        return PreparedImages(
            jnp.zeros((count, self.image_size, self.image_size, self.channel_count)), others
        )

    def _sample_weights(self) -> Values:
        return sample_from_priors(self.priors, self.shapes)

    def _sample_statistics(self) -> Values:
        """A fit measures these sites after the weights, so their vague priors only state their supports."""
        shapes = self.flax_network.statistic_shapes
        priors = {
            name: (dist.LogNormal if name.endswith(".var") else dist.Normal)(0.0, 10.0) for name in shapes
        }
        return sample_from_priors(priors, shapes)

    def _observe_heads(self, values: Values, images: Any, labels: Any) -> None:
        key = numpyro.prng_key() if self.has_dropout else None
        all_logits = self._apply(values, images, key, shared_dropout=False)
        labels_by_head = labels if isinstance(labels, Mapping) else {self.heads[0]: labels}
        for head in self.heads:
            suffix = "" if head == self.heads[0] else f".{head}"
            logits = numpyro.deterministic(f"logits{suffix}", all_logits[head])
            if labels is None or head in labels_by_head:
                with numpyro.plate(f"source{suffix}", len(logits)):
                    observe_labels(
                        f"labels{suffix}", logits, labels_by_head.get(head), labels is labels_by_head
                    )

    def _apply_network(self, values: Values, images: Any, key: Array | None, shared_dropout: bool) -> Values:
        prepared = images if isinstance(images, PreparedImages) else self.prepare(images)
        return self.flax_network.compute_logits(values, prepared, key, shared_dropout)
