# Like claims_made, but a second vision model looks at the image or clip in place of a reference.
task: claims_checked
include: [verdict.yml, seeing.yml]
answered_by: checker
reads: claims_list
documents: !function tellback.tasks.claims.hooks.build_checker_documents
documents_from: !function tellback.tasks.claims.hooks.build_listed_claim_documents
known_reply: !function tellback.tasks.claims.hooks.get_verdict_without_reader
reader_checks: !function tellback.tasks.claims.reader_tests.choose_checker_tests
process_results: !function tellback.tasks.claims.hooks.score_listed_claim
metrics: !function tellback.tasks.claims.hooks.build_precision_metrics
headline: precision,flexible
metadata:
  version: 2
  same_prompts_as: [1]
