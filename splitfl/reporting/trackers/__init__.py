"""`train.report_to`: a process of its own follows `metrics.jsonl`, and sends its numbers to an experiment tracker."""
