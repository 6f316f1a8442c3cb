"""Reading llama-perplexity's results."""

from pytest_rig.llama import perplexity


def test_an_old_builds_comparison_is_whole_without_its_extent():
    output = "kl_divergence: 1.12 seconds per pass\nMean PPL(Q) :  28.92 ± 6.6\nMean    KLD:   0.000002 ± 0.000001\n"
    assert perplexity.is_cut_short(output)
    assert not perplexity.is_cut_short(output := output + "Same top p: 100.000 ± 0.000 %\n")
    assert perplexity.scores_in(output).kld == 2e-6


def test_a_perplexity_of_nan_is_a_result_and_none_is_not():
    start = "perplexity: calculating perplexity over 2 chunks, n_ctx=128, batch_size=128\n"
    assert str(perplexity.scores_in(start + "[1]12.5,[2]-nan,\n").perplexity) == "nan"
    assert perplexity.scores_in(start + "[1]12.5,\nperplexity : failed to decode\n") is None
