"""`score_choices`: the probability of each of a few continuations of one prompt.

A token is scored by the logits of the position before it, so a choice's last token never runs, and
choices that begin alike share positions. After a prompt P, the choices "yes", "no", "no way" and
"not at all", at a token a word, need two sequences:

    P not at    at P's last token, read yes, no and not; after "not", read at; then read all
    P no        after "no", read way

The second finds P in the prefix cache. If every choice is one token, P alone is the one sequence.
"""

import functools
import math
from array import array
from typing import NamedTuple

from batchgen.frontend.prompts.choice_tokens import Tokens
from batchgen.protocol.core import CoreRequest, Scoring, Task
from batchgen.protocol.logprobs import softmax
from batchgen.protocol.request import ScoredChoice


class Branch(NamedTuple):
    """What one sequence has after the prompt."""

    tokens: Tokens  # a whole choice
    shared: int  # how many of those stand at positions that an earlier branch reads
    candidates: tuple[Tokens, ...]  # for each later position, the tokens to read there


class ChoiceTree(NamedTuple):
    texts: tuple[str, ...]
    branches: list[Branch]
    terms: list[list[int]]  # for each choice, its tokens' places among all branches' candidates


@functools.lru_cache(maxsize=32)
def choice_tree(texts: tuple[str, ...], choices: tuple[Tokens, ...]) -> ChoiceTree:
    # A node is a run of tokens that some choice goes on from. Node 0 is the prompt's end.
    children: list[dict[int, int]] = [{}]  # by token, the node that it leads to
    paths = []
    for tokens in choices:
        paths.append(path := [0])
        for token in tokens:
            if token not in children[path[-1]]:
                children[path[-1]][token] = len(children)
                children.append({})
            path.append(children[path[-1]][token])

    branches, read, place_of = [], set(), dict[int, int]()
    for tokens, path in sorted(zip(choices, paths, strict=True), key=lambda pair: -len(pair[0])):
        if unread := [node for node in path[:-1] if node not in read]:
            read.update(unread)
            candidates = tuple(tuple(children[node]) for node in unread)
            branches.append(Branch(tokens, len(tokens) - len(unread), candidates))
            for child in (child for node in unread for child in children[node].values()):
                place_of[child] = len(place_of)
    return ChoiceTree(texts, branches, [[place_of[node] for node in path[1:]] for path in paths])


def branch_requests(prompt: "array[int]", adapter: int, tree: ChoiceTree) -> list[CoreRequest]:
    return [
        CoreRequest(
            Task.SCORE,
            prompt + array("i", branch.tokens),
            adapter,
            Scoring(len(prompt) + branch.shared, candidates=branch.candidates),
            is_sibling=index > 0,
        )
        for index, branch in enumerate(tree.branches)
    ]


def scored_choices(tree: ChoiceTree, logprobs: list[float]) -> list[ScoredChoice]:
    """`logprobs` are those of all the branches' candidates, in order."""
    totals = [math.fsum(logprobs[place] for place in places) for places in tree.terms]
    return [
        ScoredChoice(text=text, logprob=total, probability=share)
        for text, total, share in zip(tree.texts, totals, softmax(totals), strict=True)
    ]
