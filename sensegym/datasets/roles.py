"""Which columns are the episode, the time and the coordinates: as told, else by name, else it is asked."""

from itertools import permutations

from sensegym.datasets import names
from sensegym.datasets.choices import NONE, AmbiguousLogError, Choices, Options
from sensegym.datasets.keys import count_episodes
from sensegym.datasets.names import named, quantities
from sensegym.datasets.table import Table
from sensegym.datasets.trajectories import listed
from sensegym.errors import SenseGymError


class Roles:
    def __init__(self, table: Table, choices: Choices, with_actions: bool) -> None:
        self.table, self.choices = table, choices
        self.columns, self.episode, self.time, self.actions, self.angles, *others = table.chosen(choices)
        self.ground_truth, self.free_columns = others
        taken = {*self.columns, *self.episode, *self.time, *self.actions, *self.ground_truth}
        taken.update(self.free_columns)
        self.unassigned = [
            name for name in table.columns if name not in taken and table.kinds[name] != "empty"
        ]
        known = set(named(self.unassigned, *names.ROLES))
        self.unknown = [name for name in self.unassigned if name not in known and name not in table.entries]
        self.has_episode = bool(choices.episode or table.file_per_episode)
        if not choices.time:
            self.time = self.clocks()[:1]
        if table.headerless and self.unassigned and not (choices.time and (self.columns or self.has_episode)):
            raise ask_about_columns(self, "has no header, so say which column is which", self.unassigned)
        if self.free_columns and not self.columns:
            candidates = table.numeric([name for name in self.unassigned if name not in known])
            answers = [{"columns": table.words(group)} for group in quantities(candidates)]
            raise AmbiguousLogError("--free-keys needs --columns, the columns that a sense pays for", answers)
        self.key_columns = self._slice_keys() if self.free_columns else None
        self.columns = self.columns or self._coordinates(
            [name for name in self.unassigned if name not in known]
        )
        if len(choices.ground_truth) < len(self.ground_truth):  # A stem, whose order the user did not give.
            self.ground_truth = names.match_axes(self.ground_truth, self.columns)
        self.actions = (self.actions if choices.actions else self._actions()) if with_actions else []
        ids = [] if choices.episode else named(self.unassigned, names.EPISODE, names.IDENTITY)
        numbers = self.columns + self.free_columns + self.ground_truth + self.actions
        table.load(numbers + table.numeric(self.time), self.episode + ids)
        if not choices.episode:
            self.episode = self._episode(ids)

    def _slice_keys(self) -> dict[str, slice]:
        """The slice of the paid and free columns that each name in `columns` and `free_keys` selects."""
        slices: dict[str, slice] = {}
        owners: dict[str, str] = {}
        for key in self.choices.columns + self.choices.free_keys:
            names = self.table.resolve("columns", [key])
            if repeated := [name for name in names if name in owners]:
                raise SenseGymError(
                    f"--columns and --free-keys select {self.table.title(repeated[0])} twice, as "
                    f"{owners[repeated[0]]!r} and as {key!r}"
                )
            slices[key] = slice(len(owners), len(owners) + len(names))
            owners |= dict.fromkeys(names, key)
        return slices

    def clocks(self) -> list[str]:
        kinds = self.table.kinds
        clocks = named(self.unassigned, names.STAMP, names.CLOCK, names.COUNTER)
        clocks = [name for name in clocks if kinds[name] != "text" or named([name], "time(stamp)?")]
        return clocks + [name for name in self.unassigned if kinds[name] == "date" and name not in clocks]

    def _coordinates(self, unnamed: list[str]) -> list[str]:
        table = self.table
        states = named(table.vectors, names.STATE)
        states = [name for name in states if set(table.vectors[name]).isdisjoint(self.ground_truth)]
        whole = len(states) == 1 and not any(name.startswith("obs/") for name in table.columns)
        # A column called x that holds no numbers is a fault to report, not a label to pass over.
        measured = {*table.numeric(unnamed), *named(unnamed, "[xyz]")} - set(self.time)
        found = table.vectors[states[0]] if whole else [name for name in unnamed if name in measured]
        if not found:
            raise SenseGymError(f"{table.name} has no coordinates among {listed(table.columns)}")
        groups = quantities(found)
        if len(groups) > 1 and not table.headerless and not (whole and len(groups) == len(found)):
            kinds = listed([" ".join(table.words(group)[:4]) for group in groups], 8)
            advice = "so name the coordinates with --columns, and any actions with --actions"
            raise ask_about_columns(self, f"has columns that may differ in unit ({kinds}), {advice}", found)
        return found

    def _actions(self) -> list[str]:
        table, found = self.table, self.table.numeric(named(self.unassigned, names.ACTION))
        plain = [name for name in found if names.stem(table.entries.get(name, name)) in ("action", "actions")]
        if not plain and len(groups := quantities(found)) > 1:
            answers = [{"actions": table.words(group)} for group in (found, *groups)]
            raise AmbiguousLogError(f"{table.name} has several kinds of action, so choose", answers)
        return plain or found

    def _episode(self, ids: list[str]) -> list[str]:
        table, files = self.table, count_episodes(self.table, [])
        ids = [name for name in ids if files < count_episodes(table, [name]) < table.height]
        if ids[1:] and count_episodes(table, ids[:1]) < count_episodes(table, ids):
            cause = f"{table.name}: {listed(ids)} could each tell episodes apart, or only all together"
            raise AmbiguousLogError(cause, [{"episode": table.words(s)} for s in (ids, *([n] for n in ids))])
        return ids[:1]


def _open_roles(roles: Roles) -> list[str]:
    episode_known = roles.has_episode or named(roles.unassigned, names.EPISODE, names.IDENTITY)
    time_known = roles.time or roles.choices.time
    return ["episode"] * (not episode_known) + ["time"] * (not time_known)


def ask_about_columns(roles: Roles, cause: str, candidates: list[str]) -> AmbiguousLogError:
    """Offer each quantity as the coordinates; with no clock, the first unknown columns as the keys."""
    table, open_roles = roles.table, _open_roles(roles)
    groups = [group for group in quantities(candidates) if len(group) > 1 or named(group, "[xyz]")]
    if table.headerless or not groups:
        groups = [candidates]

    def coordinates(names: list[str]) -> Options:
        return {} if roles.columns else {"columns": table.words(names)}

    if not (table.headerless or ("time" in open_roles and roles.unknown)):
        return AmbiguousLogError(f"{table.name} {cause}", list(map(coordinates, groups)))
    readings = list(permutations(roles.unknown[:2], len(open_roles)))
    if len(open_roles) == 2:
        readings.append(("", roles.unknown[0]))  # One recording, with its time.
    answers = []
    for reading in readings:
        keys = [table.words([name]) if name else NONE for name in reading]
        rest = [name for name in groups[0] if name not in reading]
        if roles.columns or rest:
            answers.append(dict(zip(open_roles, keys, strict=True)) | coordinates(rest))
    no_keys: Options = dict.fromkeys(open_roles, NONE) if table.headerless else {}
    return AmbiguousLogError(f"{table.name} {cause}", answers, no_keys | coordinates(groups[0]))


def ask_about_time(roles: Roles, cause: str, other_episodes: bool = False) -> AmbiguousLogError:
    """Offer the other clocks, and perhaps other episodes, before no time at all."""
    words = roles.table.words
    answers = [{"time": words([name])} for name in roles.clocks() if name not in roles.time]
    if other_episodes:
        ids = [name for name in roles.unknown if name not in roles.columns][:4]
        count = count_episodes(roles.table, roles.episode)
        ids = [name for name in ids if count_episodes(roles.table, [*roles.episode, name]) > count]
        answers += [{"episode": words([*roles.episode, name])} for name in ids]
        answers += [{"episode": NONE}, {"time": NONE}] * bool(roles.episode)
    return AmbiguousLogError(cause, answers, {"time": NONE})
