"""Batches whose requests share prefixes: by design, and at random."""

from dataclasses import replace

from batches import Request


def segments(*lengths, tree="tree"):
    return {f"{tree}-{level}": length for level, length in enumerate(lengths)}


def below(prefix, queries=1, own_keys=40):
    """A request with `own_keys` keys and then its new tokens after `prefix`."""
    return Request(queries, sum(prefix.values()) + own_keys + queries, prefix)


def staircase(lengths, members=1, tree="tree"):
    """`members` decodes leave the trunk after each of its segments."""
    ends = range(1, len(lengths) + 1)
    return [below(segments(*lengths[:end], tree=tree)) for end in ends for _ in range(members)]


def random_forest(random, tiling, count):
    """`count` requests in any order, most of them on the branches of a few trees."""

    def queries():
        tile = max(tiling.rows // tiling.group, 2)
        return random.choice([1, 1, 1, 1, 2, random.randint(1, tile), random.randint(tile, 3 * tile)])

    def segment():
        return random.choice([random.randint(1, 300), random.randint(300, 3000), 128 * random.randint(4, 24)])

    nodes = [{f"root-{index}": 1000 + segment()} for index in range(random.randint(1, 3))]
    for index in range(random.randint(1, 6)):
        nodes.append(random.choice(nodes[-2:]) | {f"node-{index}": segment()})

    def member():
        return below(random.choice(nodes), queries(), random.choice([0, random.randint(1, 600)]))

    def writer():
        """Its new tokens lie in pages that the members hold as their past."""
        prefix, new = random.choice(nodes), queries()
        return Request(new, random.randint(new, sum(prefix.values())), prefix)

    def stranger():
        return below({}, queries(), random.choice([0, random.randint(1, 9000)]))

    def idle():
        return random.choice([Request(0, 0), below(random.choice(nodes), queries=0)])

    def short_of_keys():
        """Its first rows see nothing."""
        return Request(5, random.randint(0, 4))

    return [
        kind() for kind in random.choices([member, writer, stranger, idle, short_of_keys], [24, 3, 3, 2, 1], k=count)
    ]


def with_random_rules(random, request):
    """Spans near the new tokens, which may overlap, be padding or run past the end, and any open prefix."""

    def span():
        first = max(request.length - random.randint(0, request.queries + random.choice([0, 40, 700])), 0)
        return first, first + random.choice([0, 1, random.randint(2, 40), random.randint(40, 900)])

    spans = tuple(span() for _ in range(random.randint(0, 3)))
    open_prefix = random.choice([0, random.randint(0, request.length + 9), *[sum(request.prefix.values())] * 3])
    return replace(request, causal=random.random() < 0.7, spans=spans, open_prefix=open_prefix)
