"""float32 operands that break the usual ways of splitting a product. Each function changes normal a and b in place."""

import torch


def _powers_of_ten(like, shape, low, high):
    return 10 ** (torch.rand(shape, device=like.device, dtype=torch.float64) * (high - low) + low)


def exponents_spread_within_rows(a, b):
    a *= _powers_of_ten(a, a.shape, -30, 30)


def exponents_spread_within_columns(a, b):
    b *= _powers_of_ten(b, b.shape, -30, 30)


def opposite_spreads_make_every_term_count(a, b):
    scales = _powers_of_ten(a, a.shape[1], -30, 30)
    a *= scales
    b /= scales[:, None]


def moderate_opposite_spreads(a, b):
    scales = _powers_of_ten(a, a.shape[1], -3, 3)
    a *= scales
    b /= scales[:, None]


def rows_and_columns_of_very_different_size(a, b):
    a *= _powers_of_ten(a, (len(a), 1), -15, 15)
    b *= _powers_of_ten(b, b.shape[1], -15, 15)


def huge_entry_of_a_meets_zero(a, b):
    a[:, -1], b[-1] = 1e30, 0


def huge_entry_of_b_meets_zero_in_one_column(a, b):
    b[0, -1], a[:, 0] = 1e12, 0


def one_small_entry_is_all_that_counts(a, b):
    a[:, 1] *= 1e-9
    b[0], b[2:] = 0, 0


def _large_then_small(a, b, large):
    """In every 64 of K, a has that many large values and then small ones, and b is zero where the first 12 meet it."""
    place = torch.arange(len(b), device=a.device) % 64
    a.uniform_(1.4, 1.49).mul_(torch.where(place < large, 1, 2.0**-39))
    a[:, place == 12] /= 64
    b.uniform_(1.9, 2)[place == 12] /= 64
    b[place < 12] = 0


def large_values_all_meet_zeros_of_an_even_column(a, b):
    _large_then_small(a, b, 12)


def one_modest_product_hides_the_small_values(a, b):
    _large_then_small(a, b, 13)


def large_values_seldom_meet(a, b):
    for operand in (a, b):
        operand *= (6 * torch.randn_like(operand)).exp()


def long_lower_tail(a, b):
    a.copy_(torch.nn.functional.gelu(3 * a))


def gradients_against_nearly_dead_units(a, b):
    """A ReLU layer's weight gradient: samples of very different weight, and units that fire for few of them."""
    a *= _powers_of_ten(a, a.shape[1], -12, 0) * (torch.rand_like(a) < 0.5)
    b.relu_()[:, ::9] *= torch.rand_like(b[:, ::9]) < 4 / len(b)


def subnormal_inputs(a, b):
    a *= 1e-41
    b *= 1e30


def subnormal_results(a, b):
    a *= 1e-20
    b *= 2e-19


def near_the_maximum(a, b):
    a.sign_().mul_(torch.finfo(torch.float32).max)
    b *= 1e-6


def results_near_the_maximum(a, b):
    a.uniform_(0.9, 1).mul_(1.8e19)
    b.uniform_(0.9, 1).mul_(1.8e19 / len(b))


def all_positive(a, b):
    a.uniform_(0.5, 1)
    b.uniform_(0.5, 1)


def infinities_and_nan(a, b):
    a[0, 0], a[-1, -1] = torch.inf, torch.nan
    b[0, 0], b[1, -1], b[2, -1] = 0, -torch.inf, torch.inf


def infinity_meets_a_tiny_value(a, b):
    a[0, 0], b[0] = torch.inf, 1e-30


def zero_rows_and_columns(a, b):
    a[::2], b[:, ::3] = 0, 0


HARD = [function for name, function in list(globals().items()) if callable(function) and not name.startswith("_")]
