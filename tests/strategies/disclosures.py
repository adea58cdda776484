"""What each method's paper has a client send and keep. Nothing here is read from a strategy.

Shapes are written with C for the number of classes and D for the number of features. A string in
place of a list of shapes names some of the model's tensors.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Disclosure:
    uploads: dict  # by part
    private: tuple = ()  # parts of the client's state that the server cannot work out
    handshake: dict = field(default_factory=dict)
    class_counts: bool = False
    follow_ups: dict = field(default_factory=dict)  # a round's further uploads, one part each


MODEL, BODY = {"model": "all"}, {"model": "body"}
PROTOTYPES = {"prototypes": ["C D", "C"]}  # each class's mean features, and its count
CLUSTER = {"cluster": [""]}
GATE = ["D D", "D", "D", "D"]  # a dense layer and a LayerNorm

WHOLE_MODEL_ONLY = (
    *("fedavg", "fedprox", "moon", "fedavgm", "fedadam", "fedyogi", "fedmedian", "fedtrimmedavg"),
    *("multikrum", "fedavg_ft", "fedamp", "fedphp", "pfedla", "pfedhn", "knn_per", "pfedme"),
    *("per_fedavg", "cfl", "pfedgraph", "fedprior", "fedapa_prior"),
)

DISCLOSURES = {
    **dict.fromkeys(WHOLE_MODEL_ONLY, Disclosure(MODEL)),
    "local": Disclosure({}, private=("model",)),
    "scaffold": Disclosure(MODEL | {"control change": "trainable"}),
    "ditto": Disclosure(MODEL, private=("personal",)),
    "fedala": Disclosure(MODEL, private=("blend",)),
    "fedrod": Disclosure(MODEL, private=("own",)),
    "dbe": Disclosure(MODEL, private=("features",), handshake={"features": ["D"]}),
    "ifca": Disclosure(MODEL | CLUSTER),
    # Its own head is not private: it uploads the mean of that and the global head.
    "fedcp": Disclosure(MODEL | {"policy": ["2D D", "2D", "2D", "2D"]}),
    "fedpac": Disclosure(MODEL | PROTOTYPES | {"statistics": ["C D", ""]}, class_counts=True),
    # Its model is not private: it is a mix of the cores, which the server holds.
    "apple": Disclosure({"model": "trainable"}, private=("vector",)),
    "fedbn": Disclosure({"model": "all but norms"}, private=("own",)),
    "fedper": Disclosure(BODY, private=("own",)),
    "fedrep": Disclosure(BODY, private=("own",)),
    "fedbabu": Disclosure(BODY),
    "fedapa": Disclosure(BODY, private=("head",)),
    "fedapa_plus": Disclosure(BODY, private=("own",)),
    "gpfl": Disclosure(
        BODY | {"embeddings": ["C D"], "gamma": GATE, "beta": GATE}, private=("head",)
    ),
    "pfedfda": Disclosure(BODY | {"gaussian": ["C D", "D D"]}),
    "fedproto": Disclosure(PROTOTYPES, private=("model",), class_counts=True),
    "fedgh": Disclosure(PROTOTYPES, private=("body",), class_counts=True),
    "closed_form": Disclosure(
        {"counts": ["C", "C"]},
        class_counts=True,
        follow_ups={"sums": ["C", "C D", "blocks block block"], "losses": ["heads temperatures"]},
    ),
    # Not federated. The counts are those of all clients together.
    "centralized": Disclosure(MODEL | {"pool": ["C"]}),
}


def departures(bundle, allowed, network):
    """List the parts of `bundle` that are not as `allowed` has them."""
    classes, features = network.head.weight.shape
    sizes = {"C": classes, "D": features, "2D": 2 * features, "heads": 9, "temperatures": 37}
    # The products come in blocks, which together are as wide as the features.
    blocks = len(bundle.get("sums", {}).get("products", [None]))
    sizes |= {"blocks": blocks, "block": -(-features // blocks)}
    found = []
    for part in sorted(bundle.keys() | allowed.keys()):
        shapes = {name: tuple(tensor.shape) for name, tensor in bundle.get(part, {}).items()}
        if isinstance(expected := allowed.get(part, []), str):
            matches = shapes == model_shapes(expected, network)
        else:
            wanted = [tuple(sizes[axis] for axis in shape.split()) for shape in expected]
            matches = sorted(shapes.values()) == sorted(wanted)
        if not matches:
            found.append(part)
    return found


def model_shapes(which, network):
    tensors = network.state_dict()
    norms = {path for path, layer in network.named_modules() if "Norm" in type(layer).__name__}
    names = {
        "all": tensors,
        "body": [name for name in tensors if name.startswith("body.")],
        "trainable": dict(network.named_parameters()),
        "all but norms": [name for name in tensors if name.rpartition(".")[0] not in norms],
    }[which]
    return {name: tuple(tensors[name].shape) for name in names}
