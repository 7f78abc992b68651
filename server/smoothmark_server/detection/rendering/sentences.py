"""A verdict's statistics and settings, as one line of text."""

from smoothmark_server.detection.verdict import Finding, Verdict


def format_statistics(verdict: Verdict) -> str:
    if verdict.finding is Finding.NOT_READ:
        return ""
    statistics = f"{verdict.tokens_scored:,} tokens scored"
    if not verdict.too_short:
        z = "no z or passages without token scores" if verdict.z is None else f"z {verdict.z:.2f}"
        statistics = f"{z}, p {verdict.p_value:.2g}, {statistics}"
    if verdict.section_count > 1:
        statistics += f" in the most significant of {verdict.section_count} sections"
    if verdict.is_partial:
        statistics += f", passage z {max(span.z or 0 for span in verdict.spans):.2f}"
    parts = [statistics, f"{verdict.watermark}, tokenizer {verdict.tokenizer}"]
    if verdict.original_score is not None:
        parts.insert(1, f"its own project's detector scores {verdict.original_score:.4g}")
    if verdict.marks_tried > 1:
        parts.append(f"{verdict.marks_tried} stored settings tried")
    return "; ".join(parts)
