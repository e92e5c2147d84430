"""Which steps with prompts suit a CUDA graph. Ranks that share experts must agree on that before they see a batch."""

from disagg.scheduler.plan import MAX_DRAFT_ROWS, StepPlan

MAX_PROMPTS_PER_GRAPH = 8
LONG_CONTEXT = 8192  # from here on, a chunk may be faster with dense attention, which runs eagerly
# At this hidden size, a step with more tokens takes longer to run than to launch, so it needs no graph.
LAUNCH_BOUND_TOKENS, LAUNCH_BOUND_HIDDEN_SIZE = 1536, 4096
FP8_SPEEDUP = 1.4  # of a whole step with fp8 weights, which takes as long to launch
MAX_DECODE_SIZE = 1024
MAX_GATHERED_TOKENS = 4096  # bounds the graphs' memory, as the experts of each rank get all the ranks' tokens


def max_lockstep_tokens(num_ranks: int) -> int:
    """The most tokens that a rank with sharded experts has in a graph with prompts."""
    return min(LAUNCH_BOUND_TOKENS, MAX_GATHERED_TOKENS // num_ranks)


def max_lockstep_decodes(num_ranks: int) -> int:
    """The most tokens that a rank with sharded experts has in a graph without prompts."""
    return min(MAX_DECODE_SIZE, max(MAX_DRAFT_ROWS, max_lockstep_tokens(num_ranks)))


def min_dispatch_tokens(num_ranks: int) -> int:
    """All-to-all dispatch waits on the host for its token counts, so it starts beyond the largest graph."""
    return max(max_lockstep_decodes(num_ranks), max_lockstep_tokens(num_ranks)) + 1


def decodes_in_mixed_graph(plan: StepPlan) -> int | None:
    """The plan's number of decodes, or None if it should not run in a graph for decodes and prompts."""
    prompts = [chunk for chunk in plan.chunks if chunk.num_tokens > 1]
    if plan.num_drafts or plan.images or len(prompts) > MAX_PROMPTS_PER_GRAPH:
        return None
    if any(chunk.num_prompt_logprobs for chunk in plan.chunks) or any(each.start >= LONG_CONTEXT for each in prompts):
        return None
    return len(plan.chunks) - len(prompts)
