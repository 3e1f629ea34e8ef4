"""Plans and scores that others measured on large models, at 50 steps. They are their authors' claims.

Golden Path: arXiv 2609.39343, github.com/nanguoyu/Golden-Path-Hypothesis at 41bc4e7.
KalSea: github.com/shreeyut1905/KalSea-paper at 1a98736, on FLUX.1-dev and DrawBench.

"""

STEPS = 50
SHIFTS = {"FLUX.1-dev": 3.16, "Qwen-Image": 2.3, "HunyuanVideo": 7.0, "Wan2.1": 5.0}  # Qwen-Image's is assumed


def first(count, *others):
    return (*range(count), *others)


# For plain reuse. The searches held steps 0, 1, 2 and 49 fixed.
SEARCHED = {
    "FLUX.1-dev": (  # Golden Path: hill climbing, annealing and greedy search, and at 9 calls the best of all plans
        first(12, 13, 15, 17, 19, 24, 30, 38, 46, 49),
        first(12, 13, 14, 16, 19, 23, 29, 37, 45, 49),
        first(12, 13, 14, 16, 19, 23, 29, 38, 45, 49),
        first(5, 6, 8, 10, 14, 19, 30, 43, 49),
        first(6, 7, 8, 11, 15, 23, 39, 49),
        first(6, 7, 8, 12, 16, 21, 37, 49),
        first(3, 4, 6, 11, 24, 41, 49),
    ),
    "Qwen-Image": (  # Golden Path: the same three searches
        first(12, 13, 14, 16, 19, 24, 28, 35, 43, 49),
        first(11, 12, 14, 16, 19, 22, 26, 33, 40, 46, 49),
        first(11, 12, 14, 17, 21, 26, 31, 36, 42, 46, 49),
        first(7, 8, 10, 14, 23, 37, 49),
        first(7, 8, 11, 14, 22, 35, 49),
        first(7, 8, 11, 14, 23, 36, 49),
        first(4, 5, 9, 17, 31, 49),
        first(3, 4, 6, 9, 17, 31, 49),
        first(5, 7, 14, 26, 49),
    ),
    "HunyuanVideo": (  # Golden Path, by BudCache's search on two prompts
        first(12, 13, 15, 19, 26, 31, 38, 44, 47, 49),
        first(7, 8, 9, 12, 22, 41, 49),
        first(4, 5, 8, 13, 40, 49),
    ),
    "Wan2.1": (  # LeMiCa's, and at 13 calls MeanCache's
        first(13, 14, 16, 18, 21, 24, 29, 35, 40, 44, 47, 48, 49),
        first(10, 11, 13, 16, 20, 26, 33, 40, 45, 48, 49),
        first(9, 10, 13, 18, 25, 32, 39, 46, 49),
        first(7, 8, 12, 18, 27, 38, 49),
    ),
}


def searched(model, calls):
    return next(plan for plan in SEARCHED[model] if len(plan) == calls)


# SeaCache's usual plans: its gate varies a little by prompt. KalSea's PSNR with reuse, its forecast, and payback too.
SEACACHE = {
    first(2, 3, 6, 11, 18, 29, 41, 49): (19.46, 19.36, 19.67),
    first(3, 4, 6, 9, 13, 18, 25, 33, 41, 47, 49): (21.26, 21.91, 22.53),
    first(6, 7, 9, 11, 14, 18, 22, 27, 32, 37, 42, 46, 49): (25.33, 26.91, 27.72),
    first(7, 8, 10, 12, 15, 18, 21, 25, 29, 33, 37, 41, 45, 48, 49): (26.89, 28.79, 29.62),
}
SEACACHE_13 = list(SEACACHE)[1]
# KalSea's PSNR under other forecasts: Spectrum's, and TaylorSeer's twice. The steps follow from those methods' rules.
OTHER_FORECASTS = {
    first(5, 6, 9, 13, 18, 24, 31, 39, 48): 23.72,
    first(3, *range(7, 50, 5)): 16.92,
    first(3, *range(5, 50, 3)): 19.68,
}
# KalSea finds this 3.2 dB above SEACACHE_13, within a range, on the 30 prompts that it was derived from.
EARLIER_13, EARLIER_GAIN = first(5, 6, 8, 11, 16, 23, 31, 42, 49), 3.2
EARLIER_RANGE = (1.9, 4.6)
BEST_9_REUSED = 20.9  # Golden Path, on prompts that the search did not see
FIFTEEN_STEPS = 15.3  # SeaCache's PSNR for a plain run of 15 steps
MOVES = {1: 4.8, 7: 23.1}  # the output's change in percent, this many steps after step 25
