from vllm_paged_prefill_plugin.cli.evaluation.workload import BATCH_TOKENS, make_workload

BEGIN = 256


def encode(text, add_special_tokens=True):
    return [BEGIN] * add_special_tokens + list(text.encode())


def test_a_repeated_beginning_is_scored_once_and_long_prompts_are_cut():
    workload = make_workload(["shot. one", "shot. two", "shot. one", "x" * 99], encode, 32, new_tokens=2, depths=0)

    assert [bytes(text.tail) for text in workload.texts] == [b"shot. one", b"two", b"x" * 30]
    assert [bytes(passage.tail) for passage in workload.endings[0]] == [b"ne", b"wo", b"xx"]
    assert workload.shortened == 1


def test_every_batch_fits_the_cache_and_the_last_shares_a_long_prefix():
    workload = make_workload([f"{n} " * 4000 for n in range(9)], encode, 9000, new_tokens=4, depths=0)

    *batches, branches = workload.endings
    assert [len(batch) for batch in batches] == [4, 4, 1]
    assert all(sum(len(passage.tokens) for passage in batch) <= BATCH_TOKENS for batch in workload.endings)
    assert len({tuple(passage.tokens[:4000]) for passage in branches}) == 1 < len(branches)


def test_passkeys_reach_the_context_and_lie_at_several_depths():
    passkeys = make_workload(["text"], encode, 5000, new_tokens=2, depths=4).passkeys

    assert [len(passage.tokens) for passage in passkeys] == [1250] * 4 + [2500] * 4 + [5000] * 4
    assert len({tuple(passage.tail) for passage in passkeys}) == 12
    for passage, depth in zip(passkeys[-4:], (1 / 8, 3 / 8, 5 / 8, 7 / 8), strict=True):
        text, key = bytes(passage.head[1:]), bytes(passage.tail)
        assert (len(key), text.count(key), passage.tokens.count(BEGIN)) == (6, 2, 1)
        assert abs(text.index(key) / len(text) - depth) < 0.03
