"""The short list of plain names, and which names belong together."""

import re
from collections.abc import Iterable

# Patterns for simplified names.
_NUMBER = r"(_?(id|idx|index|no|nr|num|number|name))?"
EPISODE = rf"(ep|episode|traj|trajectory|track|trial|run|rollout|demo|recording|trip|flight){_NUMBER}"
IDENTITY = rf"(?!.*frame_id)(.*_)?(id|uuid)|(env|agent|ped|person|object|vehicle|subject|session){_NUMBER}"
STAMP = r"(.*_)?stamp(_secs?)?"
_SECONDS = r"(_(s|secs?|seconds|[mun]s|utc))?"
CLOCK = rf"(t|ts|(.*_)?(time|timestamps?|clock)|times|datetime|elapsed|secs?|seconds){_SECONDS}"
COUNTER = rf"(frame|step|time_?step|tick|sample){_NUMBER}|coords"
LAST_ROW = r"(next_|is_)?(dones?|terminated|terminations|truncated|truncations|terminals?|timeouts?)|is_last"
FIRST_ROW = r"episode_starts?|is_first"
NANOSECONDS = r"n(ano)?secs?|nanos(econds?)?"
OTHER = rf"|(.*_)?(index|idx|seq|{NANOSECONDS})|unnamed_\d+|row|seed|label|dt|rewards?|masks?|(next|is)_.*"
ACTION = r"(action|control)s?(_.*|\d+)?|acts(_\d+)?"
ROLES = (EPISODE, IDENTITY, STAMP, CLOCK, COUNTER, LAST_ROW, FIRST_ROW, OTHER, ACTION)
STATE = r"observation_state|states?|observations?|obs"
POSITION = r"[pt]?|latitude|.*(pos|position|point|translation)"
ANGLE = r".*(angle|theta|yaw|heading|bearing|azimuth|longitude).*|(.*_)?(roll|pitch|phi|psi|rot|lon)(_.*)?"
QUATERNION = r"(.*_)?(q|quat|quaternion|orientation|rotation|rot)(_.*)?"
# After other words, "lat" and "long" are as likely lateral and longitudinal.
_PLACE = r"((.*_)?(gps|gnss|ins|nav|geo|fix|global|pos|position|loc|location|coords?)_)?"
LATITUDE = rf"((.*_)?latitude|{_PLACE}lat)(_(deg|degrees|dd|rad))?"
LONGITUDE = rf"((.*_)?longitude|{_PLACE}(lon|long|lng))(_(deg|degrees|dd|rad))?"
ALTITUDE = r"(.*_)?(alt|altitude)"
_UNIT = r"\s*(\(.*\)|\[\D*\])"


def simplified(name: str) -> str:
    """A name without its case, unit or punctuation: "Track ID" and "trackId (#)" are both "track_id"."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", re.sub(_UNIT, "", name))
    return re.sub(r"[\W_]+", "_", name).strip("_").casefold()


def named(names: Iterable[str], *patterns: str) -> list[str]:
    """Those that match, in the order of the patterns."""
    found = [name for pattern in patterns for name in names if re.fullmatch(pattern, simplified(name))]
    return list(dict.fromkeys(found))


def stem(name: str) -> str:
    """A name without its axis or number: "vx" gives "v", and "head_y" and "head[1]" give "head"."""
    if named([name], LATITUDE, LONGITUDE, ALTITUDE):
        return "latitude"
    name = re.sub(r"(?<![a-z])(roll|pitch|yaw)(?![a-z])", "angle", simplified(name)).rstrip("0123456789")
    return re.sub(r"(?<![a-z])[xyzw](?![a-z])|^([a-z]|pos|vel|acc)[xyzw]$", r"\1", name).strip("_")


def match_axes(names: list[str], reference: list[str]) -> list[str]:
    """`names` in the order of `reference`, if both end in the same axes, such as x and y. Else unchanged."""
    by_axis = {simplified(name)[-1:]: name for name in names}
    axes = [simplified(name)[-1:] for name in reference]
    if len(by_axis) == len(names) and sorted(by_axis) == sorted(axes) and set(axes) <= set("xyzw"):
        return [by_axis[axis] for axis in axes]
    return names


def quantities(names: Iterable[str]) -> list[list[str]]:
    """Names in groups of one stem and one stated unit, with positions first."""
    groups: dict[tuple[str, ...], list[str]] = {}
    names = list(names)
    # Of several altitudes, only the one with the latitude's prefix is part of that position.
    prefixes = {simplified(name).rpartition("lat")[0] for name in named(names, LATITUDE)}
    altitudes = named(names, ALTITUDE)
    for name in names:
        units = [] if stem(name) == "latitude" else re.findall(_UNIT, name)
        if name in altitudes and altitudes[1:] and simplified(name).rpartition("alt")[0] not in prefixes:
            units = [name]
        groups.setdefault((stem(name), *units), []).append(name)
    return sorted(groups.values(), key=lambda group: not re.fullmatch(POSITION, stem(group[0])))
