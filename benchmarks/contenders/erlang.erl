#!/usr/bin/env escript
%% Prints one sample to a line: its name, and its value in seconds, calls per second or MiB.
-module(erlang_echo).
-mode(compile).
-export([main/1, init/1, handle_call/3, handle_cast/2]).

main(Arguments) ->
    [Calls, Queued, Kills] = [list_to_integer(Each) || Each <- Arguments],
    logger:set_primary_config(level, none),
    {ok, _} = supervisor:start_link(?MODULE, supervisor),
    [call() || _ <- lists:seq(1, Calls)],
    report(call, [timed(fun call/0) || _ <- lists:seq(1, Calls)]),
    report(rate, [Queued / timed(fun() -> queue(Queued) end) || _ <- lists:seq(1, 3)]),
    report(restart, [timed(fun restart/0) || _ <- lists:seq(1, Kills)]),
    {memory, Bytes} = process_info(whereis(echo), memory),
    report(memory, [Bytes / 1048576]).

init(supervisor) ->
    Child = #{id => echo, start => {gen_server, start_link, [{local, echo}, ?MODULE, echo, []]}},
    {ok, {#{intensity => 1000}, [Child]}};
init(echo) ->
    {ok, none}.

handle_call(Message, _From, State) -> {reply, Message, State}.

handle_cast(_Message, State) -> {noreply, State}.

call() -> gen_server:call(echo, <<"hello">>).

queue(Count) ->
    Requests = [gen_server:send_request(echo, <<"hello">>) || _ <- lists:seq(1, Count)],
    [{reply, _} = gen_server:receive_response(Request, infinity) || Request <- Requests].

restart() ->
    exit(whereis(echo), kill),
    call_once_up().

call_once_up() ->
    try call() catch exit:_ -> erlang:yield(), call_once_up() end.

timed(Action) ->
    Began = erlang:monotonic_time(nanosecond),
    Action(),
    (erlang:monotonic_time(nanosecond) - Began) / 1.0e9.

report(Name, Values) -> [io:format("~s ~e~n", [Name, Value]) || Value <- Values].
