"""Sessions in the shape of those that Codex, Claude Code and Open WebUI hold. Each yields a turn's cached share."""

INSTRUCTIONS = " ".join(f"Rule {number}: keep each change small, and run the tests." for number in range(60))
COMMAND = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {"command": {"type": "string", "enum": ["ls", "pwd"]}},
    "required": ["command"],
    "additionalProperties": False,
}
PATCH = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /(.|\\n)+/'}
CODEX_TOOLS = [
    {"type": "function", "name": "shell", "description": "Runs a command.", "strict": False, "parameters": COMMAND},
    {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": PATCH},
    {"type": "namespace", "name": "mcp__docs", "description": "", "tools": [{"type": "function", "name": "find"}]},
    {"type": "web_search", "external_web_access": False},
]


def codex(sdk, model):
    def said(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    items = [said("developer", "Ask before writing."), said("user", "<cwd>/src</cwd>"), said("user", "List the files.")]
    for choice in ({"type": "function", "name": "shell"}, "auto", "auto"):
        *_, last = sdk.responses.create(
            model=model,
            instructions=INSTRUCTIONS,
            input=items,
            tools=CODEX_TOOLS,
            tool_choice=choice,
            parallel_tool_calls=False,
            include=["reasoning.encrypted_content"],
            prompt_cache_key="session",
            store=False,
            stream=True,
            max_output_tokens=12 if choice == "auto" else 200,
        )
        response = last.response
        assert "web_search" in response.warnings[0]
        items += [item.model_dump(exclude_unset=True) for item in response.output]
        calls = [item for item in response.output if item.type == "function_call"]
        assert calls or choice == "auto"
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "a.py"} for call in calls]
        items += results or [said("user", "Go on.")]
        yield response.usage.input_tokens_details.cached_tokens / response.usage.input_tokens


def claude_code(sdk, model):
    cached = {"cache_control": {"type": "ephemeral"}}
    tools = [
        {"name": "Bash", "description": "Runs a command.", "input_schema": COMMAND},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    messages = [{"role": "user", "content": [{"type": "text", "text": "List the files.", **cached}]}]
    for turn, choice in enumerate(({"type": "any", "disable_parallel_tool_use": True}, *[{"type": "auto"}] * 2)):
        header = f"x-anthropic-billing-header: cc_version=2.1.177.01c; cc_entrypoint=cli; cch={turn}a{turn}f0;"
        with sdk.beta.messages.stream(
            model=model,
            system=[{"type": "text", "text": header}, {"type": "text", "text": INSTRUCTIONS, **cached}],
            messages=messages,
            tools=tools,
            tool_choice=choice,
            metadata={"user_id": "someone"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            max_tokens=12 if turn else 32000,
        ) as stream:
            reply = stream.get_final_message()
        calls = [block for block in reply.content if block.type == "tool_use"]
        assert calls or turn
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "a.py"} for call in calls]
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results or "Go on."},
            {"role": "system", "content": f"<total_tokens>{9 - turn} tokens left</total_tokens>"},
        ]
        usage = reply.usage
        yield usage.cache_read_input_tokens / (usage.cache_read_input_tokens + usage.input_tokens)


def open_webui(sdk, model):
    """Between turns it asks for a title, with a prompt of its own."""
    messages = [{"role": "system", "content": INSTRUCTIONS}]
    for question in ("Hello.", "Which rule is first?", "And the last?"):
        messages.append({"role": "user", "content": question})
        *chunks, last = sdk.chat.completions.create(
            model=model, messages=messages, stream=True, stream_options={"include_usage": True}, max_tokens=12
        )
        messages.append(
            {"role": "assistant", "content": "".join(each.choices[0].delta.content or "" for each in chunks)}
        )
        task = [{"role": "user", "content": f"### Task:\nGive this chat a title.\n### Chat History:\n{question}"}]
        sdk.chat.completions.create(model=model, messages=task, max_completion_tokens=2)
        yield last.usage.prompt_tokens_details.cached_tokens / last.usage.prompt_tokens
