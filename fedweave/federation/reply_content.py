"""Builds and opens the records that every kind of reply consists of."""

from collections.abc import Mapping

from flwr.app import (
    ConfigRecord,
    ConfigRecordValues,
    Message,
    MetricRecord,
    MetricRecordValues,
    RecordDict,
)

from fedweave.core.tensors import Bundle
from fedweave.federation import protocol

PRIVATE = "keeps-scores"  # marks a reply whose site does not tell its own scores


def content_of(
    metrics: Mapping[str, MetricRecordValues],
    bundle: Bundle | None = None,
    about: Mapping[str, ConfigRecordValues] | None = None,
) -> RecordDict:
    content = RecordDict({part: protocol.to_record(each) for part, each in (bundle or {}).items()})
    content["metrics"] = MetricRecord({**metrics})
    if about:
        content["about"] = ConfigRecord({**about})
    return content


def about_of(reply: Message) -> ConfigRecord:
    about = reply.content.get("about")
    return about if isinstance(about, ConfigRecord) else ConfigRecord()


def has_metric(reply: Message, key: str) -> bool:
    """Tell whether a reply whose metrics have been read before has this optional one."""
    return key in reply.content["metrics"]
