-- The first two are parts of input_tokens. Earlier calls did not record them.
ALTER TABLE model_calls ADD COLUMN cached_input_tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE model_calls ADD COLUMN cache_write_tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE model_calls ADD COLUMN web_searches INTEGER NOT NULL DEFAULT 0;

-- What budgets count. It is stored, so that a change of a route's weights leaves earlier calls alone.
ALTER TABLE model_calls ADD COLUMN charged_tokens INTEGER NOT NULL DEFAULT 0;
UPDATE model_calls SET charged_tokens = input_tokens + output_tokens;
