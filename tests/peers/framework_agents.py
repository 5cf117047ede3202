"""The order-tracking agent in two frameworks, each written as its own documentation has it."""


def tracker(row):
    def track(order: int) -> str:
        """Gives the status of an order."""
        return row["status"] if order == row["order"] else "This customer has no such order."

    return track


async def openai_agents(row, base_url, api_key, model):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
    from openai import AsyncOpenAI

    chat = OpenAIChatCompletionsModel(model, AsyncOpenAI(base_url=base_url, api_key=api_key))
    agent = Agent(name="Support", instructions="Look orders up.", model=chat, tools=[function_tool(tracker(row))])
    run = Runner.run_streamed(agent, row["prompt"][-1]["content"])
    async for _ in run.stream_events():
        pass
    return row["status"] in run.final_output


def langchain(row, messages, base_url, api_key, model):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model=model, base_url=base_url, api_key=api_key, temperature=0), [tracker(row)])
    return row["status"] in agent.invoke({"messages": messages})["messages"][-1].content
